/* Ordinary uses of files, signals and memory, which must print what they print natively. */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <semaphore.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/select.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#define SHOW(expression) (errno = 0, show(#expression, (long)(expression)))

static void show(const char *text, long value) { printf("%s = %ld %s\n", text, value, value < 0 ? strerror(errno) : ""); }

static void files(void) {
  char text[4096] = "", start[4096];
  struct stat status;
  getcwd(start, sizeof start);
  SHOW(mkdir("d/", 0777));
  SHOW(mkdir("d", 0777));
  int file = open("d/f", O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  SHOW(fcntl(file, F_GETFD));
  SHOW(write(file, "0123456789", 10));
  SHOW(pwrite(file, "ab", 2, 3));
  SHOW(lseek(dup(file), 2, SEEK_SET));
  SHOW(read(file, text, 4));
  SHOW(ftruncate(file, 8));
  SHOW(fsync(file));
  SHOW(flock(file, LOCK_EX));
  SHOW(fcntl(file, F_SETLK, &(struct flock){.l_type = F_WRLCK}));
  SHOW(isatty(file));
  printf("%s %s\n", text, (char *)mmap(NULL, 8, PROT_READ, MAP_PRIVATE, file, 0));
  SHOW(symlink("f", "d/s"));
  SHOW(link("d/f", "d/h"));
  SHOW(rename("d/h", "d/g"));
  SHOW(readlink("d/s", text, 9));
  SHOW(readlink("d/f", text, 9));
  SHOW(chmod("d/s", 0640));
  SHOW(utimensat(AT_FDCWD, "d/f", (struct timespec[]){{1, 0}, {2, 0}}, 0));
  SHOW(stat("d/s", &status));
  printf("%o %ld %ld %ld\n", status.st_mode, status.st_size, status.st_nlink, status.st_mtime);
  SHOW(lstat("d/s", &status) || S_ISLNK(status.st_mode));
  SHOW(access("d/absent", F_OK));
  SHOW(strcmp(realpath("d/../d/s", NULL) + strlen(start), "/d/f"));
  struct dirent **entries;
  for (int count = scandir("d", &entries, NULL, alphasort); count-- > 0;) puts(entries[count]->d_name);
  SHOW(chdir("d"));
  SHOW(strcmp(getcwd(text, sizeof text) + strlen(start), "/d"));
  SHOW(unlink("f/"));
  SHOW(unlink("f") || unlink("g") || remove("s"));
  SHOW(chdir(".."));
  SHOW(remove("d"));
}

static void pipes(void) {
  int ends[2];
  fd_set set;
  SHOW(pipe(ends));
  FD_ZERO(&set);
  FD_SET(ends[0], &set);
  SHOW(select(ends[0] + 1, &set, NULL, NULL, &(struct timeval){0, 1000}) || FD_ISSET(ends[0], &set));
  SHOW(write(ends[1], "x", 1));
  struct pollfd wanted[] = {{ends[0], POLLIN}, {200, POLLIN}, {-1, POLLIN}};
  SHOW(poll(wanted, 3, -1));
  printf("%d %d %d\n", wanted[0].revents, wanted[1].revents, wanted[2].revents);
  close(ends[0]);
  signal(SIGPIPE, SIG_IGN);
  SHOW(write(ends[1], "x", 1));
  sem_t semaphore;
  sem_init(&semaphore, 0, 0);
  SHOW(sem_timedwait(&semaphore, &(struct timespec){time(NULL) - 1}));
}

static char alternate[1 << 16];
static sigjmp_buf out;

static void handler(int signal, siginfo_t *info, void *context) {
  sigset_t mask;
  sigprocmask(SIG_BLOCK, NULL, &mask);
  printf("handler %d %d %d %d\n", signal, info->si_signo, sigismember(&mask, signal),
         (size_t)((char *)&mask - alternate) < sizeof alternate);
  if (signal == SIGABRT) siglongjmp(out, 1);
}

static void signals(void) {
  struct sigaction action = {.sa_sigaction = handler, .sa_flags = SA_SIGINFO};
  sigaction(SIGUSR1, &action, NULL), sigaction(SIGABRT, &action, NULL);
  SHOW(raise(SIGUSR1));
  SHOW(raise(SIGCHLD));
  sigset_t mask;
  sigemptyset(&mask), sigaddset(&mask, SIGUSR1);
  sigprocmask(SIG_BLOCK, &mask, NULL);
  SHOW(kill(getpid(), SIGUSR1));
  SHOW(sigpending(&mask) || sigismember(&mask, SIGUSR1));
  SHOW(sigprocmask(SIG_UNBLOCK, &mask, NULL));
  sigaltstack(&(stack_t){.ss_sp = alternate, .ss_size = sizeof alternate}, NULL);
  action.sa_flags |= SA_ONSTACK | SA_NODEFER | SA_RESETHAND;
  sigaction(SIGUSR2, &action, NULL);
  SHOW(raise(SIGUSR2));
  SHOW(signal(SIGUSR2, SIG_IGN) == SIG_DFL);
  if (!sigsetjmp(out, 1)) abort();
}

static void memory(void) {
  char *block = NULL;
  long sum = 0;
  for (long size = 1; size < 200 << 20; size *= 3) (block = realloc(block, size))[size - 1] = size;
  for (long size = 1; size < 200 << 20; size *= 3) sum += block[size - 1];
  SHOW(sum);
  SHOW(sysconf(_SC_PAGESIZE));
  SHOW(sysconf(_SC_NPROCESSORS_ONLN) > 0);
}

int main(void) {
  umask(022);
  files(), pipes(), signals(), memory();
  return 3;
}
