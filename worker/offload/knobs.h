#pragma once
#include <fcntl.h>
#include <sys/mman.h>
#include <cstdlib>
inline float Knob(int i, float usual) {
  static const volatile float* k = getenv("T_KNOBS") ? (float*)mmap(nullptr, 64, PROT_READ, MAP_SHARED, open(getenv("T_KNOBS"), O_RDONLY), 0) : nullptr;
  return k && k[i] != 0 ? k[i] : usual;
}
