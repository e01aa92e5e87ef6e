import subprocess
import sys

PAPER = '''
import toolfuse

class Paper(toolfuse.Tool):
    def __init__(self):
        super().__init__()
        self.text = ""

    @toolfuse.action
    def type_letter(self, letter: str) -> str:
        """Type one letter."""
        self.text += letter
        return "OK"

    @toolfuse.observation
    def read(self) -> str:
        """Read the paper."""
        return self.text
'''


def install_toolfuse(folder):
    """It pins an old `openai`, so it goes in a folder of its own, without its dependencies."""
    flags = "install", "--quiet", "--no-deps", "--target", folder, "toolfuse==0.1.25", "toolcore>=0.1,<0.2"
    subprocess.run([sys.executable, "-m", "pip", *flags], check=True, capture_output=True)
