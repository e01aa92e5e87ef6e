"""Work a case's reference solution in its environment, for a prompt or for training."""

from engine.core.errors import InputError
from engine.core.loops import run_to_end
from engine.core.tools import FINISH, GIVE_ANSWER, GIVE_UP, Code
from engine.formats.pack import Example, ExampleStep, Pack, names_finish
from engine.tasks.suite import Case, Suite
from engine.tools.adapters import tool_from_object
from engine.tools.tool import all_actions, close_tool


def suite_pack(suite: Suite, base: Pack) -> Pack:
    """`base` with the suite's system text and examples. A text that was written for Finish keeps that protocol."""
    system = base.system if suite.system is None else suite.system.replace("$", "$$")
    examples = [run_to_end(worked(suite, case)) for case in suite.examples]
    protocol = "finish" if names_finish(suite.system or "") and not suite.coached else base.protocol
    return base.model_copy(update={"system": system, "examples": examples, "protocol": protocol})


async def worked(suite: Suite, case: Case) -> Example:
    """The observations are those that a search would get. If the last call fails, the attempt gives up."""
    environment = tool_from_object(suite.environment(case))
    actions = {action.name: action for action in all_actions(environment)}
    steps, code = [], Code.OK
    try:
        for step in case.steps or ():
            if step.name not in actions:
                raise InputError(f"the solution of {case.question!r} calls {step.name}, which is not offered")
            result = await actions[step.name].function.call(step.arguments)
            code = result.code
            steps.append(
                ExampleStep(thought=step.thought, name=step.name, arguments=step.arguments, observation=result.text)
            )
    finally:
        close_tool(environment)
    if code != Code.OK:
        thought, ending = "That failed, so I give up.", {"return_type": GIVE_UP}
    else:
        thought = "That is all." if case.answer is None else f"The answer is {case.answer}."
        answer = "done" if case.answer is None else str(case.answer)
        ending = {"return_type": GIVE_ANSWER, "final_answer": answer}
    return Example(query=case.question, steps=[*steps, ExampleStep(thought=thought, name=FINISH, arguments=ending)])
