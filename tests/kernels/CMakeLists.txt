yoke_test(kernels_test USES yoke_cpu_kernels nlohmann_json::nlohmann_json)
