#include <nanobind/ndarray.h>

namespace nb = nanobind;
using Floats = nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

template <class Framework> nb::ndarray<Framework, float, nb::ndim<1>> twice(Floats x) {
    float *y = new float[x.shape(0)];
    nb::capsule owner(y, [](void *memory) noexcept { delete[] static_cast<float *>(memory); });
    for (size_t i = 0; i < x.shape(0); i++)
        y[i] = 2 * x(i);
    return {y, {x.shape(0)}, owner};
}

NB_MODULE(with_ndarray, module) {
    module.def("take", [](Floats) {});
    module.def("twice_for_numpy", &twice<nb::numpy>);
    module.def("twice_for_torch", &twice<nb::pytorch>);
}
