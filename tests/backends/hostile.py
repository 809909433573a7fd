"""Text that a shell, ssh, Slurm or YAML would like to interpret."""

HOSTILE = [
    "-rf",
    "two  words ",
    'it\'s "quoted"',
    "$HOME ${PATH} $(touch pwned) `touch pwned`",
    "one\ntwo\r\n~.\n",
    "back\\slash; # & | > pwned * %j : !!",
    "gr\u00fc\u00df \U0001f600\t\u2028",
]
