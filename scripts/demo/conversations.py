"""Random conversations drawn from text.toml, varied in the ways that people and clients vary them."""

import json
import random
import re
import tomllib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Json = dict[str, Any]

TEXT = tomllib.loads(Path(__file__).with_name("text.toml").read_text(encoding="utf-8"))
CHAT = TEXT["chat"]
TOPICS = TEXT["topics"]
WEATHER = TEXT["weather"]
WORDS = CHAT["words"].split()
STRESSED_WEIGHT = 6
ONSETS = ["", "", "", "", *"bcdfghjklmnpqrstvwyz", "br", "ch", "sh", "st", "th", "fr", "pr"]


@dataclass(frozen=True)
class Conversation:
    messages: list[Json]  # OpenAI-style; the last is the assistant's
    think: bool | int
    tools: list[Json] | None


def user(content: str) -> Json:
    return {"role": "user", "content": content}


def assistant(thought: str, content: str) -> Json:
    return {"role": "assistant", "reasoning_content": thought, "content": content}


class Author(random.Random):
    """A seeded source of conversations. The `stressed` topics come up more often than their weights say."""

    stressed: Collection[str] = ()

    def conversation(self) -> Conversation:
        has_weather = self.chance(0.25)
        tools = [self.weather_tool()] * has_weather + [self.other_tool()] * self.chance(0.07)
        self.shuffle(tools)
        messages = [{"role": "system", "content": self.fill(self.choice(CHAT["systems"]))}] * self.chance(0.25)
        for _ in range(self.choices([1, 2, 3, 5, 9], [66, 20, 8, 4, 2])[0]):
            about_weather = self.chance(0.7 if has_weather else 0.3 if tools else 0.1)
            messages += self.weather_turn(has_weather) if about_weather else self.turn()
        think = self.choices([False, True, self.randint(1, 100)], [35, 45, 20])[0]
        return Conversation(messages, think, tools or None)

    def drill(self) -> Conversation:
        """Names to repeat. Tool calls hold too few copied tokens to teach copying in a short training."""
        names = " ".join(self.city() for _ in range(self.randint(2, 7)))
        question = f"{self.phrase().lower()} {names}{self.choice(['', '?', '.', ' today?'])}"
        return Conversation([user(question), assistant("", f"In {names}.")], False, None)

    def turn(self) -> list[Json]:
        weights = [
            STRESSED_WEIGHT if name in self.stressed else topic.get("weight", 1) for name, topic in TOPICS.items()
        ]
        (topic,) = self.choices(list(TOPICS.values()), weights)
        question = self.retype(self.fill(self.choice(topic["questions"])))
        return [user(question), assistant(topic["thought"], self.choice(topic["answers"]))]

    def weather_turn(self, has_tool: bool) -> list[Json]:
        city = self.city()
        typed = city.lower() if city in WEATHER["cities"] and self.chance(0.15) else city
        question = self.retype(self.choice(WEATHER["questions"])).replace("{CITY}", "{city}")
        asking = user(question.replace("{city}", typed))
        if not has_tool:
            excuse = f"To check the weather in {city}, I need a tool called `get_weather`."
            return [asking, assistant("I have no way to look outside.", excuse)]
        function = {"name": "get_weather", "arguments": json.dumps({"city": city})}
        calling = assistant("The weather tool can tell me.", "")
        calling["tool_calls"] = [{"id": "call", "type": "function", "function": function}]
        result, report = self.weather(city)
        answering = assistant("Now I can report the result.", report)
        return [asking, calling, {"role": "tool", "tool_call_id": "call", "content": result}, answering]

    def city(self) -> str:
        return self.choice(WEATHER["cities"]) if self.chance(0.5) else self.invented_word().capitalize()

    def weather(self, city: str) -> tuple[str, str]:
        """A tool's result, and the sentence that reports what it holds."""
        form = self.choice(WEATHER["results"])
        sky = self.choice(WEATHER["skies"])
        degrees = self.choices([self.randint(0, 35), self.randint(36, 99), -self.randint(1, 20)], [70, 22, 8])[0]
        spelled = self.choice([sky, sky, sky.capitalize()])
        result = form.format(city=city, sky=spelled, degrees=degrees, noise=self.phrase())
        facts = [sky] * ("{sky}" in form) + [f"{degrees} degrees"] * ("{degrees}" in form)
        return result, f"In {city} it is {' and '.join(facts) or 'hard to say: I cannot read that result'}."

    def weather_tool(self) -> Json:
        city = {"type": "string"}
        if self.chance(0.35):
            city["description"] = self.choice(WEATHER["city_descriptions"])
        if self.chance(0.1):
            city["title"] = "City"
        properties: Json = {"city": city}
        if self.chance(0.1):
            properties["unit"] = {"type": "string", "enum": ["celsius", "fahrenheit"]}
        description = self.choice([*WEATHER["descriptions"], self.phrase()])
        return self.tool("get_weather", description, properties)

    def other_tool(self) -> Json:
        properties = {self.word(): {"type": self.choice(["string", "integer"])}}
        return self.tool(self.choice([*CHAT["other_tools"], self.word()]), self.phrase(), properties)

    def tool(self, name: str, description: str, properties: Json) -> Json:
        schema: list[tuple[str, Any]] = [("type", "object"), ("properties", properties)]
        schema += [("required", list(properties)[:1])] * self.chance(0.7)
        schema += [("additionalProperties", False)] * self.chance(0.15)
        if self.chance(0.2):
            self.shuffle(schema)
        function = {"name": name, "parameters": dict(schema)} | ({"description": description} if description else {})
        return {"type": "function", "function": function}

    def retype(self, question: str) -> str:
        """The question as someone might really type it."""
        if self.chance(0.3):
            question = question.rstrip("?.!") + self.choice(["", "", "", "?", ".", "!"])
        if self.chance(0.06) and len(question) > 14 and "{" not in question:
            slip = self.randrange(len(question))
            question = question[:slip] + question[slip + 1 :]
        if self.chance(0.12):
            question = self.choice(CHAT["openers"]) + self.choice([str.lower, str])(question[0]) + question[1:]
        if self.chance(0.08):
            question += self.choice(CHAT["closers"])
        return self.choices([question, question.lower(), question.upper()], [72, 27, 1])[0]

    def fill(self, template: str) -> str:
        return re.sub("[*#]", lambda gap: self.phrase() if gap[0] == "*" else str(self.randint(0, 120)), template)

    def phrase(self) -> str:
        return " ".join(self.word() for _ in range(self.choice([1, 1, 2, 3, 4])))

    def word(self) -> str:
        word = self.choice(WORDS) if self.chance(0.85) else self.invented_word()
        return word.capitalize() if self.chance(0.08) else word

    def invented_word(self) -> str:
        """Stands for the words and places that the text does not hold."""
        syllables = (
            self.choice(ONSETS) + self.choice("aaeeiioouy") + self.choice(["", self.choice("cdghklmnnrrssttwx")])
            for _ in range(self.choice([1, 2, 2, 3]))
        )
        return "".join(syllables)

    def chance(self, probability: float) -> bool:
        return self.random() < probability
