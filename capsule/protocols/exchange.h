/* The C exchange table: ours, and finding another library's. */
#ifndef DLBRIDGE_EXCHANGE_H
#define DLBRIDGE_EXCHANGE_H

#include "cuda/driver.h"

/* The 1.x table in a `__dlpack_c_exchange_api__` capsule, which lives as long as the process. Null,
 * with no exception, for any other object. */
const DLPackExchangeAPI *exchange_table_of(PyObject *capsule);

/* The current stream of the table's framework on a CUDA device. */
int exchange_current_stream(const DLPackExchangeAPI *table, int device, CUstream *handle);

/* Puts our table on the Tensor type. */
int exchange_init(PyObject *module);

#endif
