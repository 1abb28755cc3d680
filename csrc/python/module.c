#define CUMP_IMPORTS_NUMPY
#include "module.h"

#include "channel/handle.h"
#include "storage.h"
#include "wire.h"

#define FIELD(name) {#name, offsetof(struct cump_state, name)},
static const struct field {
    const char *name;
    size_t offset;
} hooks[] = {CUMP_HOOKS(FIELD)}, names[] = {CUMP_NAMES(FIELD)};

static const struct {
    const char *name;
    long value;
} constants[] = {
    {"DROP_OLDEST", CUMP_QUEUE_DROP_OLDEST},
    {"BROADCAST", CUMP_QUEUE_BROADCAST},
    {"TOMBSTONES", CUMP_QUEUE_TOMBSTONES},
    {"SHUT_DOWN", CUMP_DO_SHUT_DOWN},
    {"TASK_DONE", CUMP_DO_TASK_DONE},
    {"PRESUME_PRODUCER", CUMP_DO_PRESUME_PRODUCER},
    {"HAND_OVER", CUMP_DO_HAND_OVER},
    {"OFFER", CUMP_DO_OFFER},
    {"UNSUBSCRIBE", CUMP_DO_UNSUBSCRIBE},
    {"SET", CUMP_DO_SET},
    {"CLEAR", CUMP_DO_CLEAR},
    {"HOST", CUMP_HOST},
    {"STAGED", CUMP_STAGED},
};

#define COUNT(array) (sizeof(array) / sizeof *(array))

static PyObject **slot_of(struct cump_state *state, const struct field *field)
{
    return (PyObject **)((char *)state + field->offset);
}

static PyObject *configure(PyObject *module, PyObject *args, PyObject *keywords)
{
    (void)args;
    for (size_t i = 0; keywords && i < COUNT(hooks); i++) {
        PyObject *value = PyDict_GetItemString(keywords, hooks[i].name);
        PyObject **slot = slot_of(PyModule_GetState(module), &hooks[i]);
        if (value)
            Py_XSETREF(*slot, Py_NewRef(value));
    }
    Py_RETURN_NONE;
}

int cump_py_need_numpy(void)
{
    return PyArray_API ? 0 : _import_array();
}

static int add_type(PyObject *module, PyType_Spec *spec, PyTypeObject **type)
{
    *type = (PyTypeObject *)PyType_FromModuleAndSpec(module, spec, NULL);
    return *type ? PyModule_AddType(module, *type) : -1;
}

static int set_up_process(void)
{
    static bool is_done;
    if (is_done)
        return 0;
    cump_gpu_install(cump_py_current_streams);
    is_done = cump_leases_guard_forks() == CUMP_OK && cump_guards_survive_forks() == CUMP_OK;
    if (!is_done)
        PyErr_SetString(PyExc_ImportError, cump_status_detail());
    return is_done ? 0 : -1;
}

static int exec_module(PyObject *module)
{
    struct cump_state *state = PyModule_GetState(module);
    PyMethodDef *tables[] = {cump_domain_functions, cump_span_functions, cump_stream_functions,
                             cump_launch_functions, cump_storage_functions};
    if (add_type(module, &cump_handle_spec, &state->handle_type) < 0 ||
        add_type(module, &cump_span_spec, &state->span_type) < 0 ||
        add_type(module, &cump_guard_spec, &state->guard_type) < 0 ||
        add_type(module, &cump_packer_spec, &state->packer_type) < 0)
        return -1;
    for (size_t i = 0; i < COUNT(tables); i++)
        if (PyModule_AddFunctions(module, tables[i]) < 0)
            return -1;
    for (size_t i = 0; i < COUNT(constants); i++)
        if (PyModule_AddIntConstant(module, constants[i].name, constants[i].value) < 0)
            return -1;
    for (size_t i = 0; i < COUNT(names); i++) {
        *slot_of(state, &names[i]) = PyUnicode_InternFromString(names[i].name);
        if (!*slot_of(state, &names[i]))
            return -1;
    }
    return set_up_process();
}

static PyMethodDef functions[] = {
    {"configure", (PyCFunction)(void (*)(void))configure, METH_VARARGS | METH_KEYWORDS, NULL},
    {0},
};

static PyModuleDef_Slot slots[] = {
    {Py_mod_exec, exec_module},
#ifdef Py_mod_multiple_interpreters
    {Py_mod_multiple_interpreters, Py_MOD_MULTIPLE_INTERPRETERS_NOT_SUPPORTED}, /* one member a process */
#endif
    {0},
};

/* The state is never cleared: a tensor's deleter may need it until the process ends. */
static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,  .m_name = "cump._core", .m_size = sizeof(struct cump_state),
    .m_methods = functions, .m_slots = slots,
};

PyMODINIT_FUNC PyInit__core(void)
{
    return PyModuleDef_Init(&definition);
}
