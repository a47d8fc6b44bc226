/* ckpttools.tensors._kernel: checks each call's buffers, then runs its loop without the GIL. See _kernel.pyi. */

#define Py_LIMITED_API 0x030A0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "kernel_paths.h"

/* Raise this with kernel.py's whenever a call changes, so that a module left from an older build is not used. */
#define INTERFACE 1

/* Py_buffer joined the stable ABI only in 3.11. These two stay in that ABI for good, though 3.13's headers omit them.
 * They do not lock the buffer, so callers pass numpy arrays, which keep their memory while they are referenced. */
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
PyAPI_FUNC(int) PyObject_AsReadBuffer(PyObject *, const void **, Py_ssize_t *);
PyAPI_FUNC(int) PyObject_AsWriteBuffer(PyObject *, void **, Py_ssize_t *);

/* Below this, getting the GIL back would take longer than the work. */
#define BRIEF_BYTES 16384

#define WITHOUT_GIL(nbytes, work)                                                  \
    do {                                                                           \
        PyThreadState *state = (nbytes) < BRIEF_BYTES ? NULL : PyEval_SaveThread(); \
        work;                                                                      \
        if (state) PyEval_RestoreThread(state);                                    \
    } while (0)

typedef struct {
    char *data;
    size_t nbytes;
} Buffer;

static int supported_paths;

static int require(int condition, const char *problem) {
    if (!condition) PyErr_SetString(PyExc_ValueError, problem);
    return condition;
}

/* Converters for PyArg_ParseTuple's "O&". */

static int readable(PyObject *object, void *result) {
    const void *data;
    Py_ssize_t nbytes;
    if (PyObject_AsReadBuffer(object, &data, &nbytes) < 0) return 0;
    *(Buffer *)result = (Buffer){(char *)data, (size_t)nbytes};
    return 1;
}

static int writable(PyObject *object, void *result) {
    void *data;
    Py_ssize_t nbytes;
    if (PyObject_AsWriteBuffer(object, &data, &nbytes) < 0) return 0;
    *(Buffer *)result = (Buffer){data, (size_t)nbytes};
    return 1;
}

static int a_size(PyObject *object, void *result) {
    *(size_t *)result = PyLong_AsSize_t(object);
    return !PyErr_Occurred();
}

static int a_kind(PyObject *object, void *result) {
    size_t kind;
    if (!a_size(object, &kind) || !require(kind < KINDS, "no such kind of float")) return 0;
    *(int *)result = (int)kind;
    return 1;
}

static int a_path(PyObject *object, void *result) {
    size_t index;
    if (!a_size(object, &index) || !require(index < (size_t)supported_paths, "this processor lacks that path")) return 0;
    *(const Path **)result = &PATHS[index];
    return 1;
}

/* Whether a buffer holds exactly `rows` times `row_bytes`. Dividing cannot overflow. */
static int holds(Buffer buffer, size_t rows, size_t row_bytes) {
    return buffer.nbytes % row_bytes == 0 && buffer.nbytes / row_bytes == rows;
}

static int same_count(Buffer a, int a_kind, Buffer b, int b_kind, size_t *count) {
    *count = a.nbytes / width_of(a_kind);
    return require(holds(a, *count, width_of(a_kind)) && holds(b, *count, width_of(b_kind)), "the lengths differ");
}

static int apart(Buffer a, Buffer b) {
    uintptr_t x = (uintptr_t)a.data, y = (uintptr_t)b.data;
    return require(x + a.nbytes <= y || y + b.nbytes <= x, "the buffers overlap");
}

/* Whether `lines` runs of `length` elements, `stride` apart, lie within a buffer. */
static int fits(Buffer buffer, size_t width, size_t lines, size_t length, size_t stride) {
    size_t room = buffer.nbytes / width;
    return length <= room && (!stride || lines - 1 <= (room - length) / stride);
}

static PyObject *call_all_finite(PyObject *Py_UNUSED(module), PyObject *args) {
    const Path *path;
    Buffer values;
    int kind, is_finite;
    if (!PyArg_ParseTuple(args, "O&O&O&", a_path, &path, readable, &values, a_kind, &kind)) return NULL;
    WITHOUT_GIL(values.nbytes, is_finite = path->all_finite(values.data, kind, values.nbytes / width_of(kind)));
    return PyBool_FromLong(is_finite);
}

static PyObject *call_convert(PyObject *Py_UNUSED(module), PyObject *args) {
    const Path *path;
    Buffer source, out;
    int source_kind, out_kind, is_finite;
    size_t count;
    if (!PyArg_ParseTuple(args, "O&O&O&O&O&", a_path, &path, readable, &source, a_kind, &source_kind, writable, &out,
                          a_kind, &out_kind) ||
        !same_count(source, source_kind, out, out_kind, &count) || !apart(source, out))
        return NULL;
    WITHOUT_GIL(out.nbytes, is_finite = path->convert(source.data, source_kind, out.data, out_kind, count));
    return PyBool_FromLong(is_finite);
}

static PyObject *call_add_low_rank(PyObject *Py_UNUSED(module), PyObject *args) {
    const Path *path;
    Buffer base, out, left, right;
    LowRank job;
    int is_finite;
    if (!PyArg_ParseTuple(args, "O&O&O&O&O&O&O&O&O&O&", a_path, &path, readable, &base, a_kind, &job.base_kind, writable,
                          &out, a_kind, &job.out_kind, readable, &left, readable, &right, a_size, &job.rank, a_size,
                          &job.columns, a_size, &job.skip) ||
        !same_count(base, job.base_kind, out, job.out_kind, &job.count) ||
        !((base.data == out.data && base.nbytes == out.nbytes) || apart(base, out)) ||
        !require(job.rank && job.rank <= right.nbytes / (4 * PANEL) && job.skip < job.columns &&
                     holds(right, (job.columns - 1) / PANEL + 1, 4 * PANEL * job.rank) &&
                     holds(left, (job.skip + job.count + job.columns - 1) / job.columns, 4 * job.rank),
                 "the factors do not fit the run"))
        return NULL;
    job.base = base.data;
    job.out = out.data;
    job.left = (const f32 *)left.data;
    job.right = (const f32 *)right.data;
    WITHOUT_GIL(out.nbytes + right.nbytes, is_finite = path->add_low_rank(&job));
    return PyBool_FromLong(is_finite);
}

static PyObject *call_compare(PyObject *Py_UNUSED(module), PyObject *args) {
    const Path *path;
    Buffer xs, ys;
    int x_kind, y_kind;
    double atol;
    size_t count;
    Gaps gaps;
    if (!PyArg_ParseTuple(args, "O&O&O&O&O&d", a_path, &path, readable, &xs, a_kind, &x_kind, readable, &ys, a_kind,
                          &y_kind, &atol) ||
        !same_count(xs, x_kind, ys, y_kind, &count))
        return NULL;
    WITHOUT_GIL(xs.nbytes, gaps = path->compare(xs.data, x_kind, ys.data, y_kind, count, atol));
    return Py_BuildValue("Ld", (long long)gaps.beyond, gaps.largest);
}

static PyObject *call_transpose(PyObject *Py_UNUSED(module), PyObject *args) {
    Buffer source, out;
    Transposition job;
    size_t width;
    if (!PyArg_ParseTuple(args, "O&O&O&O&O&O&O&", readable, &source, a_size, &job.source_stride, writable, &out, a_size,
                          &job.out_stride, a_size, &job.rows, a_size, &job.columns, a_size, &width) ||
        !require(width && width <= 16 && !(width & (width - 1)), "no such element size") || !apart(source, out) ||
        !require(job.rows && job.columns && fits(source, width, job.columns, job.rows, job.source_stride) &&
                     fits(out, width, job.rows, job.columns, job.out_stride),
                 "the matrix does not fit its buffers"))
        return NULL;
    job.source = source.data;
    job.out = out.data;
    WITHOUT_GIL(out.nbytes, transpose(&job, width));
    return Py_BuildValue("");
}

static PyObject *call_paths(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    PyObject *names = PyTuple_New(supported_paths);
    for (int index = 0; names && index < supported_paths; index++) {
        PyObject *name = PyUnicode_FromString(PATHS[index].name);
        if (!name || PyTuple_SetItem(names, index, name) < 0) Py_CLEAR(names);
    }
    return names;
}

static PyMethodDef methods[] = {
    {"add_low_rank", call_add_low_rank, METH_VARARGS, NULL},
    {"all_finite", call_all_finite, METH_VARARGS, NULL},
    {"compare", call_compare, METH_VARARGS, NULL},
    {"convert", call_convert, METH_VARARGS, NULL},
    {"paths", call_paths, METH_NOARGS, NULL},
    {"transpose", call_transpose, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_methods = methods};

PyMODINIT_FUNC PyInit__kernel(void) {
    PyObject *module = PyModule_Create(&definition);
    supported_paths = count_supported_paths();
    if (module && (PyModule_AddIntMacro(module, INTERFACE) < 0 || PyModule_AddIntMacro(module, PANEL) < 0)) Py_CLEAR(module);
    return module;
}
