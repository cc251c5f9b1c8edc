yoke_test(doctor_test USES yoke_doctor)
add_dependencies(doctor_test stand_in_nvml)
target_compile_definitions(doctor_test PRIVATE STAND_IN_NVML="$<TARGET_FILE:stand_in_nvml>")
