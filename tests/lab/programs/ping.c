/* Says which rank it is, and bounces 128 KiB between ranks 0 and 1. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

static void leave(int signal) { _exit(0); }

int main(int argc, char **argv) {
    static char message[32768];
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    for (int turn = 0; size > 1 && rank < 2 && turn < 4; turn++) {
        if (turn % 2 == rank)
            MPI_Send(message, sizeof message, MPI_CHAR, 1 - rank, 0, MPI_COMM_WORLD);
        else
            MPI_Recv(message, sizeof message, MPI_CHAR, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
    printf("rank %d of %d\n", rank, size);
    fflush(stdout);
    /* UCX sometimes hangs while it disconnects, and by then the work is done. */
    signal(SIGALRM, leave);
    alarm(10);
    return MPI_Finalize();
}
