// Reads a kernel's architecture and parameters from what NVRTC made.
#include <elf.h>
#include <stdlib.h>
#include <string.h>

#include "standin.h"

// A cubin describes a kernel in records of four bytes: a format, an attribute, and a value or the length of what follows.
enum { FORMAT_WITH_LENGTH = 4, ATTRIBUTE_PARAMETER = 0x17 };

static bool read_records(const unsigned char *record, const unsigned char *end, struct CUfunc_st *f) {
  while (record < end) {
    if (record[0] == FORMAT_WITH_LENGTH && record[1] == ATTRIBUTE_PARAMETER) {
      struct {
        uint32_t unused;
        uint16_t index, offset;
        uint32_t flags; // with the size in the top 14 bits
      } parameter;
      memcpy(&parameter, record + 4, sizeof parameter);
      if (parameter.index >= MAX_PARAMETERS) return false;
      f->offsets[parameter.index] = parameter.offset;
      f->sizes[parameter.index] = parameter.flags >> 18;
      f->count++;
    }
    record += 4 + (record[0] == FORMAT_WITH_LENGTH ? record[2] | record[3] << 8 : 0);
  }
  return true;
}

static bool read_cubin(const unsigned char *image, struct CUfunc_st *f) {
  const Elf64_Ehdr *header = (const void *)image;
  const Elf64_Shdr *sections = (const void *)(image + header->e_shoff);
  const char *names = (const char *)image + sections[header->e_shstrndx].sh_offset;
  f->architecture = (header->e_ident[EI_ABIVERSION] >= 8 ? header->e_flags >> 8 : header->e_flags) & 0xff;
  for (const Elf64_Shdr *s = sections; s < sections + header->e_shnum; s++) {
    if (strcmp(names + s->sh_name, ".nv.info.run") == 0) {
      f->found = true;
      return read_records(image + s->sh_offset, image + s->sh_offset + s->sh_size, f);
    }
  }
  return true;
}

// A parameter of PTX is a scalar, such as ".param .u64 name", or a struct, such as ".param .align 8 .b8 name[16]".
static bool read_ptx(const char *text, struct CUfunc_st *f) {
  const char *target = strstr(text, ".target sm_"), *at = strstr(text, ".entry run(");
  if (!target) return false;
  f->ptx = true;
  f->architecture = atoi(target + strlen(".target sm_"));
  f->found = at != NULL;
  if (!at) return true;
  const char *end = strchr(at, ')');
  size_t offset = 0;
  while ((at = strstr(at, ".param .")) && at < end) {
    if (f->count == MAX_PARAMETERS) return false;
    at += strlen(".param .");
    bool is_struct = strncmp(at, "align", 5) == 0;
    size_t alignment = is_struct ? atoi(at + 5) : atoi(at + 1) / 8;
    size_t size = is_struct ? (size_t)atoi(strchr(at, '[') + 1) : alignment;
    offset = (offset + alignment - 1) / alignment * alignment;
    f->offsets[f->count] = offset;
    f->sizes[f->count++] = size;
    offset += size;
  }
  return true;
}

bool read_image(const void *image, struct CUfunc_st *f) {
  return strncmp(image, ELFMAG, SELFMAG) == 0 ? read_cubin(image, f) : read_ptx(image, f);
}
