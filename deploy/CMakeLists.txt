# What `cmake --install` installs, and the Debian package of it. The folders are fixed, since
# systemd does not look in lib64 or a multiarch folder.
install(TARGETS yoke yoke-worker RUNTIME DESTINATION bin)
install(PROGRAMS systemd/await_gpus.sh DESTINATION bin RENAME yoke-await-gpus)
install(FILES systemd/users.conf DESTINATION lib/sysusers.d RENAME yoke.conf)
install(FILES yoke.conf slurm/yoke.sbatch DESTINATION share/yoke)
install(FILES ../proto/health.proto ../proto/inference.proto ../proto/machine_report.proto
              ../proto/plan.proto ../proto/rates.proto ../proto/topology.proto
        DESTINATION share/yoke/proto)
install(FILES ../README.md ../CHANGELOG.md DESTINATION share/doc/yoke)
install(DIRECTORY ../docs DESTINATION share/doc/yoke)

function(yoke_unit file name title command arguments type watchdog start_limit)
  configure_file(systemd/yoke.service.in ${file} @ONLY)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/${file} DESTINATION lib/systemd/system)
endfunction()
yoke_unit(yoke.service yoke "" serve "" notify 90s 15min)
yoke_unit(yoke@.service %i " (%i)" serve " --instance %i" notify 90s 15min)
# A joining host may wait for its coordinator without end, and the coordinator watches its workers.
# It is refused until both have been upgraded, so it may also restart without end.
yoke_unit(yoke-join.service join " (a joining host)" join "" exec 0 0)

# An NCCL that no Debian package owns may lie in the checkout, so the installation gets a copy.
if(YOKE_CUDA)
  file(REAL_PATH ${NCCL_LIBRARY} nccl_file)
  execute_process(COMMAND dpkg-query --search ${nccl_file} RESULT_VARIABLE has_no_owner
                  OUTPUT_QUIET ERROR_QUIET)
  if(has_no_owner)
    install(FILES ${nccl_file} DESTINATION lib/yoke RENAME libnccl.so.2)
    set_target_properties(yoke-worker PROPERTIES INSTALL_RPATH "$ORIGIN/../lib/yoke")
  endif()
endif()

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The Yoke project")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Server for mixture-of-experts language models")
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION
    "Yoke serves a model over gRPC and HTTP, on NVIDIA GPUs or on the CPU.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_COMPRESSION_TYPE zstd)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS "ca-certificates, systemd | systemd-sysusers")
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS acl)
file(GLOB CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA debian/*)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
include(CPack)
