yoke_library(yoke_scheduler FOLDERS . USES yoke_architectures)
