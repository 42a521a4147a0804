/* gcc's runtimes and headers call these by weak references, if they are built to suit a glibc before 2.34, as
   conda-forge's are. Those fetch no member of an archive. These do, and the linker then drops what is unused. */

__asm__(".globl __pthread_key_create, pthread_cancel, pthread_cond_broadcast, pthread_cond_destroy");
__asm__(".globl pthread_cond_init, pthread_cond_signal, pthread_cond_timedwait, pthread_cond_wait, pthread_create");
__asm__(".globl pthread_detach, pthread_equal, pthread_getspecific, pthread_join, pthread_key_create");
__asm__(".globl pthread_key_delete, pthread_mutex_destroy, pthread_mutex_init, pthread_mutex_lock");
__asm__(".globl pthread_mutex_timedlock, pthread_mutex_trylock, pthread_mutex_unlock, pthread_mutexattr_destroy");
__asm__(".globl pthread_mutexattr_init, pthread_mutexattr_settype, pthread_once, pthread_rwlock_rdlock");
__asm__(".globl pthread_rwlock_tryrdlock, pthread_rwlock_trywrlock, pthread_rwlock_unlock, pthread_rwlock_wrlock");
__asm__(".globl pthread_self, pthread_setspecific, sched_yield");
