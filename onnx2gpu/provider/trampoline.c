/* The two symbols that ONNX Runtime looks up in a provider's library. Python fills in where the
   first leads. With no headers, libc or Python in it, one build serves every version of each. */
#ifdef _WIN32
#define EXPORT __declspec(dllexport)
int DllMainCRTStartup(void *module, unsigned reason, void *reserved) { return 1; }
#else
#define EXPORT __attribute__((visibility("default")))
#endif
typedef __SIZE_TYPE__ size_t;

EXPORT void *(*onnx2gpu_create)(void *, void *, void *, void *, size_t, size_t *);

EXPORT void *CreateEpFactories(void *name, void *api, void *logger, void *factories, size_t room,
                               size_t *count) {
    *count = 0;
    return onnx2gpu_create ? onnx2gpu_create(name, api, logger, factories, room, count) : 0;
}

/* It also stands in for Python's own release functions once the interpreter is ending. */
EXPORT void *ReleaseEpFactory(void *factory) { return 0; }
