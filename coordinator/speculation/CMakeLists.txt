yoke_library(yoke_speculation FOLDERS . USES yoke_base yoke_messages)
