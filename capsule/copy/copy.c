#include "copy/copy.h"

#include <string.h>

#include "copy/convert.h"
#include "core/threads.h"

#define GATHER_LENGTH 256
/* Long rows that are whole move so fast that a thread pays only for this many bytes of them. */
#define WHOLE_ROW_BYTES_PER_THREAD (3 << 20)

/* Strides count bytes, or bits on a packed side. */
typedef struct {
    int64_t extent, to, from;
} Axis;

/* The copy as blocks of `axes[1]` rows and `axes[0]` columns, one for each index of the rest. */
typedef struct {
    Axis axes[MAX_DIMS + 2];
    int count;
    CopySide to, from;
    int64_t to_item, from_item; /* bytes of an element that is not packed */
    bool plain;                 /* only bytes are moved */
    bool gathers;               /* the columns lie at `offsets` in the source */
    int64_t offsets[GATHER_LENGTH];
    Conversion conversion;
    Mover in, out; /* `in` alone for a plain copy; else to and from the tiles */
    int64_t tile_rows, tile_columns;
    int split;           /* the axis along which threads share the work */
    int64_t part_extent; /* of each share */
} Plan;

static int64_t smaller(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static bool is_packed(const CopySide *side) {
    return side->traits & TRAIT_PACKED;
}

static int64_t stride_unit(const CopySide *side) {
    return is_packed(side)                     ? dtype_packed_bits(side->dtype)
           : side->traits & TRAIT_BYTE_STRIDES ? 1
                                               : dtype_itemsize(side->dtype);
}

/* Sorts the axes by the destination's strides, and merges those that continue one another. */
static void collapse_axes(Plan *plan, const CopyJob *job) {
    Axis *axes = plan->axes;
    int count = 0;
    for (int i = job->ndim - 1; i >= 0; i--) {
        if (job->shape[i] == 1)
            continue;
        Axis axis = {job->shape[i], job->to.strides[i] * stride_unit(&job->to),
                     job->from.strides[i] * stride_unit(&job->from)};
        int place = count++;
        for (; place > 0 && magnitude(axes[place - 1].to) > magnitude(axis.to); place--)
            axes[place] = axes[place - 1];
        axes[place] = axis;
    }
    plan->count = 0;
    for (int i = 0; i < count; i++) {
        Axis *last = plan->count ? &axes[plan->count - 1] : NULL;
        if (last && axes[i].to - last->to == last->to * (last->extent - 1) &&
            axes[i].from - last->from == last->from * (last->extent - 1))
            last->extent *= axes[i].extent;
        else
            axes[plan->count++] = axes[i];
    }
}

static bool has_whole_rows(const Plan *plan) {
    return plan->plain && plan->count > 0 && plan->axes[0].to == plan->to_item &&
           plan->axes[0].from == plan->from_item;
}

static int useful_threads(const Plan *plan, int most) {
    if (most == 1 || !has_whole_rows(plan) || plan->axes[0].extent * plan->to_item < 1024)
        return most;
    int64_t bytes = plan->to_item;
    for (int i = 0; i < plan->count; i++)
        bytes *= plan->axes[i].extent;
    int64_t paid_for = bytes / WHOLE_ROW_BYTES_PER_THREAD;
    return paid_for < 1 ? 1 : (int)smaller(paid_for, most);
}

/* A short run that is whole on both sides, such as a pixel, moves as one item. */
static void fold_short_runs(Plan *plan) {
    Axis first = plan->axes[0];
    if (plan->count < 3 || first.to != plan->to_item || first.from != plan->from_item ||
        first.extent * plan->to_item > 64)
        return;
    plan->to_item = plan->from_item = first.extent * plan->to_item;
    memmove(plan->axes, plan->axes + 1, (size_t)--plan->count * sizeof(Axis));
}

/* The axis along which the source is densest; 0 if that is the columns'. */
static int densest_axis(const Plan *plan) {
    const Axis *axes = plan->axes;
    int best = 0;
    for (int i = 1; i < plan->count; i++)
        if (axes[i].from != 0 &&
            (magnitude(axes[i].from) < magnitude(axes[best].from) || (plan->gathers && !best)))
            best = i;
    return best;
}

/* Tiny blocks would cost more in calls than in moves. So the innermost axes become one row, with a
 * table of where its items lie in the source. */
static void gather_short_axes(Plan *plan) {
    Axis *axes = plan->axes;
    int rows = densest_axis(plan), merged = 0;
    int64_t length = 1;
    plan->offsets[0] = 0;
    if (plan->count < 3 || axes[0].extent * axes[rows ? rows : 1].extent >= GATHER_LENGTH ||
        (axes[0].from == plan->from_item && axes[0].extent >= 16) || is_packed(&plan->to) ||
        is_packed(&plan->from))
        return;
    for (; merged < plan->count && axes[merged].to == length * plan->to_item &&
           length * axes[merged].extent <= GATHER_LENGTH && length < GATHER_LENGTH / 8;
         length *= axes[merged++].extent)
        for (int64_t i = length; i < length * axes[merged].extent; i++)
            plan->offsets[i] = plan->offsets[i - length] + axes[merged].from;
    if (!(plan->gathers = merged > 0))
        return;
    axes[0] = (Axis){length, plan->to_item, 0};
    plan->count -= merged - 1;
    memmove(axes + 1, axes + merged, (size_t)(plan->count - 1) * sizeof(Axis));
}

/* The rows follow the source, unless that makes the blocks tiny after all. */
static void choose_rows(Plan *plan) {
    while (plan->count < 2)
        plan->axes[plan->count++] = (Axis){1, plan->to_item, plan->from_item};
    Axis *axes = plan->axes;
    int best = densest_axis(plan);
    if (best > 1 && !(plan->gathers && axes[0].extent * axes[best].extent < GATHER_LENGTH / 8)) {
        Axis rows = axes[best];
        memmove(axes + 2, axes + 1, (size_t)(best - 1) * sizeof(Axis));
        axes[1] = rows;
    }
}

static void prepare_source(Plan *plan, BlockStrides strides, int64_t rows, int64_t columns) {
    if (plan->gathers)
        plan->conversion.kernels->prepare_gather(&plan->in, strides, plan->offsets);
    else
        plan->conversion.kernels->prepare(&plan->in, strides, rows, columns);
}

static void prepare_movers(Plan *plan) {
    Axis columns = plan->axes[0], rows = plan->axes[1];
    const Kernels *kernels = plan->conversion.kernels;
    if (plan->plain) {
        BlockStrides strides = {plan->to_item, rows.to, columns.to, rows.from, columns.from};
        prepare_source(plan, strides, rows.extent, columns.extent);
        return;
    }
    int64_t widest = plan->from_item > plan->to_item ? plan->from_item : plan->to_item;
    int64_t length = smaller(RUN_LENGTH, RUN_BYTES / widest);
    bool turned = rows.extent > 1 && magnitude(rows.from) < magnitude(columns.from);
    int64_t wide = smaller(columns.extent, turned ? length / smaller(rows.extent, 32) : length);
    plan->tile_columns = wide ? wide : 1;
    plan->tile_rows = smaller(rows.extent, length / plan->tile_columns);

    /* A tile's rows are `tile_columns` apart, also in the narrower tiles at the edge. */
    int64_t in = plan->from_item, out = plan->to_item;
    prepare_source(plan, (BlockStrides){in, plan->tile_columns * in, in, rows.from, columns.from},
                   plan->tile_rows, plan->tile_columns);
    kernels->prepare(&plan->out,
                     (BlockStrides){out, rows.to, columns.to, plan->tile_columns * out, out},
                     plan->tile_rows, plan->tile_columns);
}

/* Moves `count` elements between bits, `step` apart from `bit` on, and bytes, lowest bit first. */
static void unpack(const CopySide *side, int64_t bit, int64_t step, char *to, int64_t count) {
    int64_t width = dtype_packed_bits(side->dtype), item = dtype_itemsize(side->dtype);
    memset(to, 0, (size_t)(count * item));
    for (bit += side->first_bit; count--; bit += step, to += item)
        for (int64_t i = 0; i < width; i++)
            to[i >> 3] |= (char)((side->data[(bit + i) >> 3] >> ((bit + i) & 7) & 1) << (i & 7));
}

static void pack(const CopySide *side, int64_t bit, int64_t step, const char *from, int64_t count) {
    int64_t width = dtype_packed_bits(side->dtype), item = dtype_itemsize(side->dtype);
    bool truth = dtype_is_bool(side->dtype);
    for (bit += side->first_bit; count--; bit += step, from += item) {
        for (int64_t i = 0; i < width; i++) {
            int set = truth ? *from != 0 : from[i >> 3] >> (i & 7) & 1, place = (bit + i) & 7;
            char *byte = &side->data[(bit + i) >> 3];
            *byte = (char)((*byte & ~(1 << place)) | set << place);
        }
    }
}

/* Gathers a tile, converts it and scatters it. A side whose rows are whole is used in place. */
static bool convert_tile(const Plan *plan, int64_t to, int64_t from, int64_t rows,
                         int64_t columns) {
    _Alignas(64) char gathered[RUN_BYTES], converted[RUN_BYTES];
    Axis column = plan->axes[0], row = plan->axes[1];
    int64_t in_row = plan->tile_columns * plan->from_item;
    int64_t out_row = plan->tile_columns * plan->to_item;
    bool changes = conversion_changes_values(&plan->conversion);
    bool in_place = plan->tile_rows == 1 || columns >= 64;

    const char *in = gathered;
    if (is_packed(&plan->from))
        for (int64_t i = 0; i < rows; i++)
            unpack(&plan->from, from + i * row.from, column.from, gathered + i * in_row, columns);
    else if (in_place && changes && column.from == plan->from_item)
        in = plan->from.data + from, in_row = row.from;
    else
        plan->in.run(&plan->in, gathered, plan->from.data + from, rows, columns);

    char *out = changes ? converted : gathered;
    bool direct = changes && !is_packed(&plan->to) && column.to == plan->to_item &&
                  (in_place || row.to == out_row);
    if (direct)
        out = plan->to.data + to, out_row = row.to;

    bool fits = true;
    if (changes && in_row == columns * plan->from_item && out_row == columns * plan->to_item)
        fits = conversion_run(&plan->conversion, out, in, rows * columns);
    else if (changes)
        for (int64_t i = 0; i < rows; i++)
            fits &= conversion_run(&plan->conversion, out + i * out_row, in + i * in_row, columns);

    if (is_packed(&plan->to))
        for (int64_t i = 0; i < rows; i++)
            pack(&plan->to, to + i * row.to, column.to, out + i * out_row, columns);
    else if (!direct)
        plan->out.run(&plan->out, plan->to.data + to, out, rows, columns);
    return fits;
}

static bool copy_block(const Plan *plan, int64_t to, int64_t from, int64_t rows, int64_t columns) {
    if (plan->plain) {
        plan->in.run(&plan->in, plan->to.data + to, plan->from.data + from, rows, columns);
        return true;
    }
    Axis column = plan->axes[0], row = plan->axes[1];
    for (int64_t r = 0; r < rows; r += plan->tile_rows)
        for (int64_t c = 0; c < columns; c += plan->tile_columns)
            if (!convert_tile(
                    plan, to + r * row.to + c * column.to, from + r * row.from + c * column.from,
                    smaller(plan->tile_rows, rows - r), smaller(plan->tile_columns, columns - c)))
                return false;
    return true;
}

/* Splits along the outermost axis that gives enough parts, else the longest, and counts them. Rows
 * and columns are split only between whole tiles. */
static int64_t plan_parts(Plan *plan, int threads) {
    const Axis *axes = plan->axes;
    int64_t wanted = 8 * threads, most = 0;
    bool short_or_turned =
        axes[0].extent < 4096 || magnitude(axes[1].from) < magnitude(axes[0].from);
    for (int i = plan->count - 1; i >= 0 && most < wanted; i--) {
        int64_t grain = i == 0 ? 1024 : i == 1 && short_or_turned ? 64 : 1;
        int64_t grains = (axes[i].extent + grain - 1) / grain;
        if (grains > most) {
            most = grains;
            plan->split = i;
            plan->part_extent = (grains + wanted - 1) / wanted * grain;
        }
    }
    return (axes[plan->split].extent + plan->part_extent - 1) / plan->part_extent;
}

static bool copy_part(const void *context, int64_t part) {
    const Plan *plan = context;
    const Axis *axes = plan->axes;
    int axis = plan->split;
    int64_t begin = part * plan->part_extent;
    int64_t end = smaller(begin + plan->part_extent, axes[axis].extent);
    int64_t extents[MAX_DIMS + 2], index[MAX_DIMS + 2];
    for (int i = 0; i < plan->count; i++) {
        extents[i] = i == axis ? end - begin : axes[i].extent;
        index[i] = 0;
    }
    int64_t to = begin * axes[axis].to, from = begin * axes[axis].from;
    while (copy_block(plan, to, from, extents[1], extents[0])) {
        int i = 2;
        for (; i < plan->count && ++index[i] == extents[i]; i++) {
            to -= (extents[i] - 1) * axes[i].to;
            from -= (extents[i] - 1) * axes[i].from;
            index[i] = 0;
        }
        if (i == plan->count)
            return true;
        to += axes[i].to;
        from += axes[i].from;
    }
    return false;
}

bool copy_can_cast(DLDataType from, DLDataType to) {
    if (dtype_equal(from, to) && dtype_bits(from) % 8 == 0)
        return true;
    Conversion conversion;
    /* A packed element is unpacked into a tile, and must fit one. */
    return conversion_prepare(&conversion, from, 0, to, 0) &&
           (dtype_bits(from) % 8 == 0 || dtype_itemsize(from) <= RUN_BYTES);
}

CopyStatus copy_run(const CopyJob *job) {
    for (int i = 0; i < job->ndim; i++)
        if (job->shape[i] == 0)
            return COPY_DONE;
    Plan plan;
    plan.to = job->to;
    plan.from = job->from;
    plan.to_item = dtype_itemsize(job->to.dtype);
    plan.from_item = dtype_itemsize(job->from.dtype);
    if (!conversion_prepare(&plan.conversion, job->from.dtype, job->from.traits, job->to.dtype,
                            job->to.traits))
        return COPY_OVERFLOW;
    plan.conversion.stays_finite = job->stays_finite;
    plan.plain = !conversion_changes_values(&plan.conversion) && !is_packed(&job->to) &&
                 !is_packed(&job->from);
    collapse_axes(&plan, job);
    int threads = useful_threads(&plan, job->threads);
    if (threads == 1 && plan.count == 1 && has_whole_rows(&plan)) {
        memcpy(job->to.data, job->from.data, (size_t)(plan.axes[0].extent * plan.to_item));
        return COPY_DONE;
    }
    if (plan.plain)
        fold_short_runs(&plan);
    plan.gathers = false;
    gather_short_axes(&plan);
    choose_rows(&plan);
    prepare_movers(&plan);
    plan.split = 0;
    plan.part_extent = plan.axes[0].extent;
    int64_t parts = threads > 1 && !is_packed(&job->to) ? plan_parts(&plan, threads) : 1;
    return threads_share(copy_part, &plan, parts, threads) ? COPY_DONE : COPY_OVERFLOW;
}
