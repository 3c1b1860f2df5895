/* hog MIB [NAME]: takes NAME as its own, prints its pid, and touches that much memory.
 * It keeps that for HOLD seconds, and maps it as shared memory if SHARED is set. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

int main(int argc, char **argv) {
    size_t size = strtoul(argv[1], NULL, 10) << 20;
    if (argc > 2)
        prctl(PR_SET_NAME, argv[2]);
    printf("hog pid %d\n", getpid());
    fflush(stdout);
    int sharing = getenv("SHARED") ? MAP_SHARED : MAP_PRIVATE;
    volatile char *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0);
    for (size_t at = 0; at < size; at += 4096)
        memory[at] = 1;
    if (getenv("HOLD"))
        sleep(atoi(getenv("HOLD")));
    puts("hog survived");
    return 0;
}
