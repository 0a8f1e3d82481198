// Redirects calls of a shared library's function, in a process that has already loaded and used the library.
#pragma once

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <span>
#include <stdexcept>
#include <string>

namespace virtual_mac {

struct Redirection {
  const char* symbol;
  void* replacement;
  int slots = 0;
};

// Rewrites the slot through which one loaded object calls the symbol, if it has one.
inline int redirect_in_object(dl_phdr_info* object, size_t, void* argument) {
  auto& redirection = *static_cast<Redirection*>(argument);
  uintptr_t entries[DT_NUM] = {};
  for (const ElfW(Phdr) & segment : std::span(object->dlpi_phdr, object->dlpi_phnum)) {
    if (segment.p_type != PT_DYNAMIC) continue;
    for (auto* entry = reinterpret_cast<ElfW(Dyn)*>(object->dlpi_addr + segment.p_vaddr); entry->d_tag; entry++) {
      if (entry->d_tag < DT_NUM) entries[entry->d_tag] = entry->d_un.d_ptr;
    }
  }
  const auto* names = reinterpret_cast<const char*>(entries[DT_STRTAB]);
  const auto* symbols = reinterpret_cast<const ElfW(Sym)*>(entries[DT_SYMTAB]);
  const auto* calls = reinterpret_cast<const ElfW(Rela)*>(entries[DT_JMPREL]);
  for (const ElfW(Rela) & call : std::span(calls, entries[DT_PLTRELSZ] / sizeof *calls)) {
    if (std::strcmp(names + symbols[ELF64_R_SYM(call.r_info)].st_name, redirection.symbol)) continue;
    const uintptr_t slot = object->dlpi_addr + call.r_offset;
    mprotect(reinterpret_cast<void*>(slot - slot % getpagesize()), getpagesize(), PROT_READ | PROT_WRITE);
    *reinterpret_cast<void**>(slot) = redirection.replacement;
    redirection.slots++;
  }
  return 0;
}

// Sends every call of libmlx.so's function `symbol` to `replacement`, for good. `original` is set first.
template <typename Function>
void interpose(const char* symbol, Function* replacement, Function*& original) {
  original = reinterpret_cast<Function*>(dlsym(dlopen("libmlx.so", RTLD_LAZY | RTLD_NOLOAD), symbol));
  Redirection redirection{symbol, reinterpret_cast<void*>(replacement)};
  if (original) dl_iterate_phdr(redirect_in_object, &redirection);
  if (!redirection.slots) throw std::runtime_error(std::string("This build of MLX does not call ") + symbol);
}

}  // namespace virtual_mac
