/* Usage: all_reduce LEN IN_PLACE. For each count on rank 0's input, prints the seconds that so
 * many all-reduces of LEN floats take. */

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* The next count, or 0 at the end. A blocking MPI call would spin through the others' turns. */
static long next_count(int rank) {
    long count = 0;
    if (rank == 0 && scanf("%ld", &count) != 1) count = 0;
    MPI_Request request;
    MPI_Ibcast(&count, 1, MPI_LONG, 0, MPI_COMM_WORLD, &request);
    for (int done = 0; MPI_Test(&request, &done, MPI_STATUS_IGNORE), !done;) usleep(20000);
    return count;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    if (argc != 3) MPI_Abort(MPI_COMM_WORLD, 2);
    int rank, len = atoi(argv[1]);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    float *values = malloc(len * sizeof(float)), *sums = malloc(len * sizeof(float));
    if (!values || !sums) MPI_Abort(MPI_COMM_WORLD, 1);
    const void *input = atoi(argv[2]) ? MPI_IN_PLACE : (void *)values;

    for (long count; (count = next_count(rank)) > 0;) {
        for (int at = 0; at < len; at++) values[at] = sums[at] = 1;
        /* The first lines the ranks up, and is checked. */
        MPI_Allreduce(input, sums, len, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        if (sums[0] != 2 || sums[len - 1] != 2) MPI_Abort(MPI_COMM_WORLD, 1);
        MPI_Barrier(MPI_COMM_WORLD);
        double start = MPI_Wtime();
        while (count--) MPI_Allreduce(input, sums, len, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        if (rank == 0) {
            printf("%.9f\n", MPI_Wtime() - start);
            fflush(stdout);
        }
    }
    return MPI_Finalize();
}
