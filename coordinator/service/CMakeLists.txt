find_library(PROMETHEUS prometheus-cpp-core REQUIRED)

yoke_library(yoke_service FOLDERS . USES yoke_chat yoke_engine yoke_grammar yoke_images yoke_messages yoke_memory ${PROMETHEUS})
set_source_files_properties(version.cc PROPERTIES
                            COMPILE_DEFINITIONS YOKE_VERSION="${PROJECT_VERSION}")
