// Each thread computes and stores one vector.

{{ functions }}
void run() {
    int vector = GROUP * THREADS + THREAD;
    if (vector < {{ size(count) }}) compute(vector);
}
