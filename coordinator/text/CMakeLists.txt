pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET libpcre2-8)
pkg_check_modules(UTF8PROC REQUIRED IMPORTED_TARGET libutf8proc)

yoke_library(yoke_text FOLDERS . jinja
             USES yoke_model_files absl::flat_hash_map PkgConfig::PCRE2 PkgConfig::UTF8PROC)
