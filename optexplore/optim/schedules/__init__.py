from . import catalog as catalog  # which fills the table of names
