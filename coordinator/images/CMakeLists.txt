find_path(STB_INCLUDE_DIR stb/stb_image.h REQUIRED)
pkg_check_modules(CRYPTO REQUIRED IMPORTED_TARGET libcrypto)

yoke_library(yoke_images FOLDERS . USES yoke_base PkgConfig::CRYPTO)
target_include_directories(yoke_images SYSTEM PRIVATE ${STB_INCLUDE_DIR})
# A corrupt file makes stb overflow integers, and read colours that its palette never set.
set_source_files_properties(decoder.cc PROPERTIES SKIP_PRECOMPILE_HEADERS ON COMPILE_OPTIONS
                            "-fwrapv;-ftrivial-auto-var-init=zero;-fno-sanitize=shift-base")
