import pytest

import tarry


@pytest.fixture
def begin(wf):
    """`await begin(answer, prompt)` starts a run that awaits `answer(prompt)`."""
    answers = []

    @wf.workflow
    async def converse(which: int, prompt: str):
        return await answers[which](prompt)

    def start(answer, prompt="[]"):
        answers.append(answer)
        return tarry.start(converse, len(answers) - 1, prompt)

    return start
