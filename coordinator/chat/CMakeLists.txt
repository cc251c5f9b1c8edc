yoke_library(yoke_chat FOLDERS . dialects USES yoke_text absl::flat_hash_set)
yoke_compile_apart(dialects)
