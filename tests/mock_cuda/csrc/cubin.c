/* Reads what a cubin, which is an ELF file, declares about its kernels and globals. */
#include "mock.h"

/* An .nv.info section is a run of these. Only the format FORMAT_SIZED has `size` bytes of values. */
typedef struct {
  uint8_t format, attribute;
  uint16_t size;
  uint32_t values[];
} InfoRecord;

enum { FORMAT_SIZED = 4 };
enum { EIATTR_MAX_THREADS = 0x05, EIATTR_REQNTID = 0x10, EIATTR_KPARAM_INFO = 0x17, EIATTR_REGCOUNT = 0x2f };

static const Elf64_Shdr *section_at(const Cubin *cubin, int index) {
  return (const Elf64_Shdr *)((const char *)cubin + cubin->e_shoff) + index;
}

static const char *section_data(const Cubin *cubin, const Elf64_Shdr *section) {
  return (const char *)cubin + section->sh_offset;
}

static const Elf64_Shdr *find_section(const Cubin *cubin, const char *prefix, const char *suffix) {
  const char *names = section_data(cubin, section_at(cubin, cubin->e_shstrndx));
  size_t prefix_length = strlen(prefix);
  for (int i = 1; i < cubin->e_shnum; i++) {
    const Elf64_Shdr *section = section_at(cubin, i);
    const char *name = names + section->sh_name;
    if (!strncmp(name, prefix, prefix_length) && !strcmp(name + prefix_length, suffix)) return section;
  }
  return NULL;
}

static const Elf64_Sym *find_symbol(const Cubin *cubin, const char *name, size_t *index) {
  const Elf64_Shdr *table = find_section(cubin, ".symtab", "");
  const Elf64_Sym *symbols = (const Elf64_Sym *)section_data(cubin, table);
  const char *names = section_data(cubin, section_at(cubin, table->sh_link));
  for (*index = 0; *index < table->sh_size / sizeof *symbols; ++*index) {
    if (!strcmp(names + symbols[*index].st_name, name)) return &symbols[*index];
  }
  return NULL;
}

static void read_info(const Cubin *cubin, const Elf64_Shdr *section, size_t symbol, CUfunction function) {
  if (!section) return;
  const char *next = section_data(cubin, section);
  const char *end = next + section->sh_size;
  while (next < end) {
    const InfoRecord *record = (const InfoRecord *)next;
    next += sizeof *record;
    if (record->format != FORMAT_SIZED) continue;
    next += record->size;
    const uint32_t *values = record->values;
    switch (record->attribute) {
      case EIATTR_MAX_THREADS:
        function->max_threads = values[0] * values[1] * values[2];
        break;
      case EIATTR_REQNTID:
        function->required_threads = values[0] * values[1] * values[2];
        break;
      case EIATTR_REGCOUNT:
        if (values[0] == symbol) function->registers = values[1];
        break;
      case EIATTR_KPARAM_INFO:
        function->parameters++;
        break;
    }
  }
}

/* Fills in the limits of the kernel named `function->name`. Returns false if there is no such kernel. */
bool read_kernel(const Cubin *cubin, CUfunction function) {
  size_t symbol;
  if (!find_section(cubin, ".text.", function->name)) return false;
  if (!find_symbol(cubin, function->name, &symbol)) return false;
  read_info(cubin, find_section(cubin, ".nv.info", ""), symbol, function);
  read_info(cubin, find_section(cubin, ".nv.info.", function->name), symbol, function);

  /* From sm_90 on, the section's size includes what the driver reserves for itself. */
  size_t reserved = settings.capability >= 90 ? ATTRIBUTE(RESERVED_SHARED_MEMORY_PER_BLOCK) : 0;
  const Elf64_Shdr *shared = find_section(cubin, ".nv.shared.", function->name);
  if (shared && shared->sh_size > reserved) function->static_shared_bytes = shared->sh_size - reserved;
  function->max_dynamic_shared_bytes -= function->static_shared_bytes;
  return true;
}

/* `*initial_value` is NULL for a global that starts as zeros. */
bool find_global(const Cubin *cubin, const char *name, size_t *bytes, const void **initial_value) {
  size_t index;
  const Elf64_Sym *symbol = find_symbol(cubin, name, &index);
  if (!symbol) return false;
  const Elf64_Shdr *section = section_at(cubin, symbol->st_shndx);
  bool initialized = section == find_section(cubin, ".nv.global.init", "");
  *bytes = symbol->st_size;
  *initial_value = initialized ? section_data(cubin, section) + symbol->st_value : NULL;
  return true;
}

/* The driver is not told an image's size, but all that is read here ends with the table of sections. */
Cubin *copy_cubin(const Cubin *cubin) {
  size_t bytes = cubin->e_shoff + cubin->e_shnum * cubin->e_shentsize;
  return memcpy(malloc(bytes), cubin, bytes);
}
