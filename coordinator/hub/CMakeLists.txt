pkg_check_modules(CURL REQUIRED IMPORTED_TARGET libcurl)
pkg_check_modules(CRYPTO REQUIRED IMPORTED_TARGET libcrypto)

yoke_library(yoke_hub FOLDERS .
             USES yoke_model_files PkgConfig::CURL PkgConfig::CRYPTO)
