yoke_library(yoke_supervisor FOLDERS . USES yoke_base yoke_services)
