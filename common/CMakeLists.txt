# What the kernels need, free of Protobuf.
yoke_library(yoke_base FOLDERS base
             USES absl::status absl::statusor absl::strings absl::str_format Threads::Threads)
yoke_library(yoke_model_files FOLDERS files USES yoke_base nlohmann_json::nlohmann_json)
yoke_library(yoke_program FOLDERS program USES yoke_base absl::flat_hash_map)
yoke_library(yoke_model FOLDERS model model/blocks model/families
             USES yoke_program yoke_model_files yoke_messages)
yoke_compile_apart(model/families)
