// Each thread claims the place that one index names. The greatest claim stays, in any order.
layout(binding = {{ binding }}) buffer Writers { int writers[]; };

{{ functions }}
void run() {
    int element = GROUP * THREADS + THREAD;
    if (element >= {{ size(count) }}) return;
    int target = load_target(element)[0];
    if (target >= 0 && target < {{ size(length) }}) {
        atomicMax(writers[address_of(element, target)[0]], writer_of(element)[0]);
    }
}
