// dlb::array: a typed dlb_array that releases itself. For C++17. Included after pybind11 or
// nanobind, it can be an argument or a result of their functions.
//
//     dlb::array<float, 1> row_sums(dlb::array<const float, 2> x) {
//         auto sums = dlb::empty<float>(x, {x.shape(0)});
//         for (int64_t i = 0; i < x.shape(0); i++) {
//             sums(i) = 0;
//             for (int64_t j = 0; j < x.shape(1); j++)
//                 sums(i) += x(i, j);
//         }
//         return sums;
//     }
#ifndef DLBRIDGE_HPP
#define DLBRIDGE_HPP

#include "dlbridge.h"

#include <complex>
#include <exception>
#include <memory>
#include <type_traits>
#include <utility>

namespace dlb {

inline constexpr int any_ndim = -1;

// Specialise it for your own element types, such as a half or a bfloat16.
template <class T, class = void> struct dtype_of;
template <class T> struct dtype_of<T, std::enable_if_t<std::is_arithmetic_v<T>>> {
    static_assert(sizeof(T) <= 8, "DLPack has no long double");
    static constexpr DLDataType value{std::is_same_v<T, bool>       ? uint8_t(kDLBool)
                                      : std::is_floating_point_v<T> ? uint8_t(kDLFloat)
                                      : std::is_signed_v<T>         ? uint8_t(kDLInt)
                                                                    : uint8_t(kDLUInt),
                                      8 * sizeof(T), 1};
};
template <class T> struct dtype_of<std::complex<T>> {
    static constexpr DLDataType value{kDLComplex, 16 * sizeof(T), 1};
};

// Throws the exception that Python has pending: as the binding library's own type if one was
// included, and else as `dlb::error`, with the exception still pending. The namespace keeps files
// that differ in this apart.
#if defined(PYBIND11_VERSION_MAJOR)
inline namespace with_pybind11 {
using error = pybind11::error_already_set;
#elif defined(NB_VERSION_MAJOR)
inline namespace with_nanobind {
using error = nanobind::python_error;
#else
inline namespace alone {
struct error : std::exception {
    const char *what() const noexcept override {
        return "dlbridge has set a Python exception";
    }
};
#endif

// With a const T it is read. With any other, writes reach the caller's array. `Flags` are
// DLB_CONTIGUOUS, DLB_CAST and DLB_NO_COPY, and a `Device` of 0 means any.
template <class T, int N = any_ndim, uint32_t Flags = 0, int32_t Device = kDLCPU> class array {
  public:
    array() noexcept = default;
    // Takes over an array of the C API that meets this type's terms.
    explicit array(dlb_array &stolen) noexcept : held_(std::exchange(stolen, dlb_array{})) {
    }
    explicit array(PyObject *object) {
        if (!borrow(object))
            throw error();
    }
    array(array &&other) noexcept : array(other.held_) {
    }
    array &operator=(array other) noexcept {
        std::swap(held_, other.held_);
        return *this;
    }
    ~array() {
        dlb_release(&held_);
    }

    // False with a Python exception set. Without `may_convert` nothing is cast or copied.
    bool borrow(PyObject *object, bool may_convert = true) noexcept {
        uint32_t flags = Flags | (std::is_const_v<T> ? 0 : DLB_WRITABLE);
        dlb_spec spec{dtype_of<std::remove_const_t<T>>::value, Device,
                      may_convert ? flags : (flags & ~uint32_t(DLB_CAST)) | DLB_NO_COPY,
                      N == any_ndim ? 0
                      : N == 0      ? DLB_SCALAR
                                    : N};
        dlb_release(&held_);
        return dlb_borrow(object, &spec, &held_) == 0;
    }

    // As `dlb_return`. The array is empty afterwards.
    PyObject *to_python() noexcept {
        return dlb_return(&held_);
    }

    T *data() const noexcept {
        return static_cast<T *>(held_.tensor.data);
    }
    int ndim() const noexcept {
        return held_.tensor.ndim;
    }
    int64_t shape(int axis) const noexcept {
        return held_.tensor.shape[axis];
    }
    // In elements.
    int64_t stride(int axis) const noexcept {
        return held_.tensor.strides[axis];
    }
    int64_t size() const noexcept {
        int64_t count = 1;
        for (int axis = 0; axis < ndim(); axis++)
            count *= shape(axis);
        return count;
    }
    DLDevice device() const noexcept {
        return held_.tensor.device;
    }
    void *stream() const noexcept {
        return held_.stream;
    }
    const dlb_array *get() const noexcept {
        return &held_;
    }

    // One index for each axis. They are not checked.
    template <class... Indices> T &operator()(Indices... indices) const noexcept {
        static_assert(Device == kDLCPU, "only the CPU's memory can be indexed here");
        static_assert(N == int(sizeof...(Indices)), "an index is needed for each of N axes");
        [[maybe_unused]] int axis = 0;
        int64_t offset = 0;
        ((offset += int64_t(indices) * (axis == N - 1 && Flags & DLB_CONTIGUOUS ? 1 : stride(axis)),
          axis++),
         ...);
        return data()[offset];
    }

  private:
    dlb_array held_{};
};

// New, uninitialised and row-major, with the device, stream and framework of `like`.
template <class T, size_t N, class U, int M, uint32_t Flags, int32_t Device>
array<T, int(N), 0, Device> empty(const array<U, M, Flags, Device> &like,
                                  const int64_t (&shape)[N]) {
    dlb_array made;
    if (dlb_empty(like.get(), dtype_of<T>::value, int32_t(N), shape, &made) < 0)
        throw error();
    return array<T, int(N), 0, Device>(made);
}

// Likewise, with its shape and element type too.
template <class T, int N, uint32_t Flags, int32_t Device>
array<std::remove_const_t<T>, N, 0, Device> empty_like(const array<T, N, Flags, Device> &like) {
    const DLTensor &tensor = like.get()->tensor;
    dlb_array made;
    if (dlb_empty(like.get(), tensor.dtype, tensor.ndim, tensor.shape, &made) < 0)
        throw error();
    return array<std::remove_const_t<T>, N, 0, Device>(made);
}

} // inline namespace
} // namespace dlb

// Among overloads, the first that takes the array as it is wins. If none does, the first one gets
// it, converted or with dlbridge's own error.
#if defined(PYBIND11_VERSION_MAJOR)
template <class T, int N, uint32_t Flags, int32_t Device>
struct pybind11::detail::type_caster<dlb::array<T, N, Flags, Device>> {
    using Array = dlb::array<T, N, Flags, Device>;
    PYBIND11_TYPE_CASTER(Array, const_name("typing.Any"));

    bool load(handle source, bool may_convert) {
        if (value.borrow(source.ptr(), may_convert))
            return true;
        if (may_convert || !PyErr_ExceptionMatches(PyExc_Exception))
            throw dlb::error();
        PyErr_Clear();
        return false;
    }

    static handle cast(Array &&result, return_value_policy, handle) {
        PyObject *object = result.to_python();
        return object ? object : throw dlb::error();
    }
};
#elif defined(NB_VERSION_MAJOR)
template <class T, int N, uint32_t Flags, int32_t Device>
struct nanobind::detail::type_caster<dlb::array<T, N, Flags, Device>> {
    using Value = dlb::array<T, N, Flags, Device>;
    static constexpr auto Name = const_name("typing.Any");
    template <class U> using Cast = movable_cast_t<U>;
    // The casters of std::optional and std::vector ask this, and then cast where nothing may throw.
    template <class U> bool can_cast() const noexcept {
        return !refusal;
    }

    // This may not throw, so a refusal is kept until the argument is asked for.
    bool from_python(handle source, uint8_t flags, cleanup_list *) noexcept {
        bool may_convert = flags & uint8_t(cast_flags::convert);
        refusal = nullptr;
        if (value.borrow(source.ptr(), may_convert))
            return true;
        refusal = std::make_exception_ptr(dlb::error());
        return may_convert;
    }

    static handle from_cpp(Value &&result, rv_policy, cleanup_list *) noexcept {
        return result.to_python();
    }

    explicit operator Value *() {
        return &checked();
    }
    explicit operator Value &() {
        return checked();
    }
    explicit operator Value &&() {
        return std::move(checked());
    }

  private:
    Value &checked() {
        if (refusal)
            std::rethrow_exception(refusal);
        return value;
    }

    Value value;
    std::exception_ptr refusal;
};
#endif

#endif
