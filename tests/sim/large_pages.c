/* Preloaded, this gives a program the rules of a kernel with 64 KiB pages, as some aarch64 machines have. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#define PAGE 65536UL
#define REAL(function) ((__typeof__(function) *)dlsym(RTLD_NEXT, #function))

long sysconf(int name)
{
    return name == _SC_PAGESIZE ? (long)PAGE : REAL(sysconf)(name);
}

void *mmap(void *addr, size_t len, int prot, int flags, int fd, off_t offset)
{
    if (offset % PAGE)
        (void)fputs("mmap from the middle of a page\n", stderr);
    if (!addr) {
        char *room = REAL(mmap)(NULL, len + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        addr = room + (PAGE - (uintptr_t)room % PAGE);
        flags |= MAP_FIXED;
    }
    return REAL(mmap)(addr, len, prot, flags, fd, offset);
}

int madvise(void *addr, size_t len, int advice)
{
    if (advice != MADV_HUGEPAGE && (uintptr_t)addr % PAGE) /* NumPy asks for that, and expects refusals */
        (void)fputs("madvise from the middle of a page\n", stderr);
    return REAL(madvise)(addr, len, advice);
}
