/* ping [STOP [hang|finalize|idle]]: says which rank it is, and bounces 128 KiB between ranks 0 and 1.
 * With STOP it makes the file STOP.ready, and goes on until STOP exists. With `idle` it sends no more
 * meanwhile, and with `hang` the ranks wait for each other for ever. With `finalize` the first waits
 * in MPI_Finalize, and the others in a barrier. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static char message[32768];
static int rank, size;

static void leave(int signal) { _exit(0); }

static void bounce(int turns) {
    for (int turn = 0; size > 1 && rank < 2 && turn < turns; turn++) {
        if (turn % 2 == rank)
            MPI_Send(message, sizeof message, MPI_CHAR, 1 - rank, 0, MPI_COMM_WORLD);
        else
            MPI_Recv(message, sizeof message, MPI_CHAR, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    bounce(4);
    printf("rank %d of %d\n", rank, size);
    fflush(stdout);
    if (argc > 1) {
        snprintf(message, sizeof message, "%s.ready", argv[1]);
        fclose(fopen(message, "w"));
    }
    if (argc > 2 && strcmp(argv[2], "hang") == 0)
        MPI_Recv(message, 1, MPI_CHAR, MPI_ANY_SOURCE, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (argc > 2 && strcmp(argv[2], "finalize") == 0)
        return rank == 0 ? MPI_Finalize() : MPI_Barrier(MPI_COMM_WORLD);
    for (int goes_on = argc > 1; goes_on; usleep(20000)) {
        bounce(argc > 2 ? 0 : 16);
        goes_on = access(argv[1], F_OK) != 0;
        MPI_Bcast(&goes_on, 1, MPI_INT, 0, MPI_COMM_WORLD);
    }
    /* UCX sometimes hangs while it disconnects, and by then the work is done. */
    signal(SIGALRM, leave);
    alarm(10);
    return MPI_Finalize();
}
