// relay WORKER MICROSECONDS: a slow link for benchmarks. It prints its address, and then for each
// line on stdin the bytes that have gone to the worker and come from it.
#include "relay.h"

int main(int argc, char **argv) {
    if (argc != 3) return fputs("usage: relay WORKER MICROSECONDS\n", stderr), 2;
    relay *r = relay_start(argv[1], strtol(argv[2], NULL, 10));
    puts(r->listener.name);
    for (char line[64]; fflush(stdout) == 0 && fgets(line, sizeof line, stdin);)
        printf("%" PRIu64 " %" PRIu64 "\n", r->n_bytes[0], r->n_bytes[1]);
    relay_stop(r);
    return 0;
}
