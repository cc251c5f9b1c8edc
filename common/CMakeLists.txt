# What the kernels need, free of Protobuf.
yoke_library(yoke_base FOLDERS .
             USES absl::status absl::statusor absl::strings absl::str_format Threads::Threads)
yoke_library(yoke_model_files FOLDERS files USES yoke_base nlohmann_json::nlohmann_json)
yoke_library(yoke_architectures FOLDERS architectures USES yoke_model_files yoke_messages)
