pkg_check_modules(CURL REQUIRED IMPORTED_TARGET libcurl)
pkg_check_modules(CRYPTO REQUIRED IMPORTED_TARGET libcrypto)

yoke_library(yoke_hub FOLDERS .
             USES yoke_base nlohmann_json::nlohmann_json PkgConfig::CURL PkgConfig::CRYPTO)
