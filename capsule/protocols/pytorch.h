/* PyTorch as a source. Its exchange table alone is not safe: it drops the conjugate and negative
 * bits, exports tensors that require grad, and holds the tensor, whose memory can be swapped. */
#ifndef DLBRIDGE_PYTORCH_H
#define DLBRIDGE_PYTORCH_H

#include "core/manager.h"

/* `calls` is the `_Calls` tuple of dlbridge/frameworks/torch.py. Null with no exception leaves the
 * tensor to that file, which can say what is wrong with it. */
Manager *import_pytorch(PyObject *tensor, const DLPackExchangeAPI *table, PyObject *calls,
                        bool takes_parameters);

/* For a tensor that was read so. False leaves it to Python, as for a dtype that NumPy lacks. */
bool pytorch_forbid_resizing(PyObject *tensor, const Manager *manager, PyObject *calls);

bool pytorch_calls_are_valid(PyObject *calls);

#endif
