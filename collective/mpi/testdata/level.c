/* An MPI that provides no more than the thread level LEVEL. Link it to a real one, which supplies the rest. */
int PMPI_Init_thread(int *argc, char ***argv, int required, int *provided);

int MPI_Init_thread(int *argc, char ***argv, int required, int *provided) {
  return PMPI_Init_thread(argc, argv, required < LEVEL ? required : LEVEL, provided);
}
