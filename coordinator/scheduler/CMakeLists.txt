yoke_library(yoke_scheduler FOLDERS . USES yoke_memory yoke_model yoke_prefix_cache yoke_speculation)
