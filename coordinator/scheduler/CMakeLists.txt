yoke_library(yoke_scheduler FOLDERS . USES yoke_architectures yoke_prefix_cache yoke_speculation)
