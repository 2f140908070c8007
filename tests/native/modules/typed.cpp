// The same functions for pybind11 and for nanobind.
#ifdef WITH_NANOBIND
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#define MODULE NB_MODULE(with_nanobind, m)
#else
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#define MODULE PYBIND11_MODULE(with_pybind11, m)
#endif

#include <dlbridge.hpp>

template <class T> static dlb::array<T, 1> row_sums(dlb::array<const T, 2> x) {
    auto sums = dlb::empty<T>(x, {x.shape(0)});
    for (int64_t i = 0; i < x.shape(0); i++) {
        sums(i) = 0;
        for (int64_t j = 0; j < x.shape(1); j++)
            sums(i) += x(i, j);
    }
    return sums;
}

static auto negated(const dlb::array<const int32_t, dlb::any_ndim, DLB_CONTIGUOUS | DLB_CAST> &x) {
    auto y = dlb::empty_like(x);
    for (int64_t i = 0; i < x.size(); i++)
        y.data()[i] = -x.data()[i];
    return y;
}

MODULE {
    m.def("row_sums", &row_sums<float>);
    m.def("row_sums", &row_sums<std::complex<double>>);
    m.def("negated", &negated);
    m.def("first", [](std::optional<dlb::array<const float, 1>> x) { return (*x)(0); });
    m.def("count_up", [](dlb::array<int64_t, 0> x) { x() += 1; });
}
