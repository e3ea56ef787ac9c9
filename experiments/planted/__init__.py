"""Problems with planted solutions and derivatives, and problems with none.

To look into a case that `python -m experiments.planted --set development` names:

    from experiments import planted

    case = planted.rebuild("valley,argmin,None,2,float32,forward,7")
    with planted.arithmetic(case.program.arithmetic):
        x, info = planted.solve(case.program, case.data, case.start)
        f = planted.pose(case.program, case.data)  # to call a solver yourself
    print(x, case.answer.solution, planted.run(case.program, [case.seed])[0])
"""

from experiments.planted.cases import rebuild
from experiments.planted.judging import tally
from experiments.planted.problems import pose
from experiments.planted.programs import Program, plan
from experiments.planted.running import arithmetic, run, solve

__all__ = ["Program", "arithmetic", "plan", "pose", "rebuild", "run", "solve", "tally"]
