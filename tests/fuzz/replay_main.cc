// `fuzz_replay FOLDER...` runs each target on the files in the subfolders of its name.
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <string>

#include "tests/fuzz/targets.h"

int main(int argc, char** argv) {
  namespace fs = std::filesystem;
  for (const yoke::fuzz::Target& target : yoke::fuzz::kTargets) {
    for (int i = 1; i < argc; ++i) {
      std::error_code ignored;
      for (const fs::path& path :
           fs::directory_iterator(argv[i] / fs::path(target.name), ignored)) {
        std::puts(path.c_str());
        std::fflush(stdout);
        std::ifstream file(path, std::ios::binary);
        target.run(std::string(std::istreambuf_iterator<char>(file), {}));
      }
    }
  }
}
