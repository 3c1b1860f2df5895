/* hog MIB [NAME]: takes NAME as its own, prints its pid, and touches that much memory. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

int main(int argc, char **argv) {
    size_t size = strtoul(argv[1], NULL, 10) << 20;
    if (argc > 2)
        prctl(PR_SET_NAME, argv[2]);
    printf("hog pid %d\n", getpid());
    fflush(stdout);
    volatile char *memory = malloc(size);
    for (size_t at = 0; at < size; at += 4096)
        memory[at] = 1;
    puts("hog survived");
    return 0;
}
