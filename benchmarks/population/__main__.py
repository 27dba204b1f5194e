"""In ``benchmarks/``: python -m population [comparison] [ablation] [learners] [risk]"""

import sys

from population.ablation import ablation
from population.comparison import comparison
from population.learners import learners
from population.risk import risk

if __name__ == "__main__":
    sections = {section.__name__: section for section in (comparison, ablation, learners, risk)}
    for name in sys.argv[1:] or sections:
        sections[name]()
