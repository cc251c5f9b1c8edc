pkg_check_modules(XXHASH REQUIRED IMPORTED_TARGET libxxhash)
yoke_library(yoke_prefix_cache FOLDERS . disk USES yoke_base yoke_messages PkgConfig::XXHASH)
