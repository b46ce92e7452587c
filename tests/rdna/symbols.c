// symbols.c: reads the symbol table of the running program, which is trusted. dladdr would know
// only the names that it exports.
#include "symbols.h"

#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static const char *map_file(const char *path) {
    struct stat status;
    const int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0) return NULL;
    void *file = fstat(fd, &status) == 0
                     ? mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_PRIVATE, fd, 0)
                     : MAP_FAILED;
    close(fd);
    return file == MAP_FAILED ? NULL : file;
}

const char *symbols_find(const void *address) {
    static const char *file;
    Dl_info place;
    if (!dladdr(address, &place)) return NULL;
    if (!file) file = map_file(place.dli_fname);
    if (!file) return NULL;
    const Elf64_Ehdr *header = (const Elf64_Ehdr *)file;
    const Elf64_Shdr *sections = (const Elf64_Shdr *)(file + header->e_shoff);
    const uintptr_t base = header->e_type == ET_DYN ? (uintptr_t)place.dli_fbase : 0;
    for (const Elf64_Shdr *s = sections; s < sections + header->e_shnum; s++) {
        if (s->sh_type != SHT_SYMTAB) continue;
        const Elf64_Sym *symbols = (const Elf64_Sym *)(file + s->sh_offset);
        for (size_t i = 0; i < s->sh_size / sizeof *symbols; i++)
            if (base + symbols[i].st_value == (uintptr_t)address && symbols[i].st_size > 0)
                return file + sections[s->sh_link].sh_offset + symbols[i].st_name;
    }
    return NULL;
}
