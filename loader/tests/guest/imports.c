/* A library with an import, which its constructor calls too. */
long host_value(long);

long at_start;
__attribute__((constructor)) static void start(void) { at_start = host_value(0); }
long ask(long question) { return host_value(question) + 1; }
