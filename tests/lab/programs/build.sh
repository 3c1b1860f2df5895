#!/bin/sh
# Runs in the image's root.
set -eu
cc -O0 -D_GNU_SOURCE -fopenmp -o crash crash.c
cc -O1 -o hog hog.c
cc -O1 -o pages pages.c
cc -O1 -o register register.c -libverbs
cc -O1 -o hold hold.c -libverbs
cc -O1 -o stall stall.c
cc -O1 -shared -fPIC -o spank_enter.so spank_enter.c
for family in openmpi mpich; do
  "mpicc.$family" -O1 -o "ping-$family" ping.c
done
# Reaches MPI only through a library, and never starts it, like a task farm that uses HDF5.
echo 'int MPI_Initialized(int *); int work(void) { int flag; return MPI_Initialized(&flag); }' |
  mpicc.mpich -shared -fPIC -x c -o libwork.so -
echo 'int work(void); int main(void) { return work(); }' |
  cc -x c -o farm - -L. -lwork -Wl,-rpath,/lab
