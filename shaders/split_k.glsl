// Workgroups that share a result each write their part to `partials`, and the last to finish
// combines them. It does so in a fixed order, so the bits do not depend on which one that is.
layout(binding = {{ split_k.partials }}) devicecoherent buffer Partials { PARTIAL partials[]; };
layout(binding = {{ split_k.counters }}) devicecoherent buffer Counters { int arrivals[]; };

shared bool is_last;

bool arrives_last(int result, int workgroups) {
    const int STORAGE = gl_StorageSemanticsBuffer | gl_StorageSemanticsShared;
    controlBarrier(gl_ScopeWorkgroup, gl_ScopeWorkgroup, STORAGE, gl_SemanticsAcquireRelease);
    if (THREAD == 0) {
        int earlier = atomicAdd(
            arrivals[result], 1, gl_ScopeDevice, STORAGE, gl_SemanticsAcquireRelease);
        is_last = earlier == workgroups - 1;
        if (is_last) arrivals[result] = 0;
    }
    controlBarrier(gl_ScopeWorkgroup, gl_ScopeWorkgroup, STORAGE, gl_SemanticsAcquireRelease);
    return is_last;
}
