yoke_library(yoke_grammar FOLDERS . USES yoke_chat)
