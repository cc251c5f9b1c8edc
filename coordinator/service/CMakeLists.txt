yoke_library(yoke_service FOLDERS . USES yoke_engine yoke_grammar yoke_messages)
set_source_files_properties(version.cc PROPERTIES
                            COMPILE_DEFINITIONS YOKE_VERSION="${PROJECT_VERSION}")
